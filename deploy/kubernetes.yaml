# One server on one GPU. Push an image, name it below, and then:
#   kubectl create secret generic sapwood --from-literal=api-key="$(openssl rand -hex 24)"
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sapwood-models
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 50Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sapwood
spec:
  replicas: 1
  strategy:
    type: Recreate # The old pod holds the GPU and the volume that a new one needs.
  selector:
    matchLabels:
      app: sapwood
  template:
    metadata:
      labels:
        app: sapwood
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pause below, 30 s for running requests, and 20 s for the cache's last writes.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: sapwood
          image: sapwood:cuda13
          args: [--model, Qwen/Qwen3-0.6B, --max-model-len, "8192"]
          env:
            - name: SAPWOOD_API_KEY
              valueFrom:
                secretKeyRef: { name: sapwood, key: api-key }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: sapwood, key: hf-token, optional: true }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits:
              memory: 16Gi
              nvidia.com/gpu: 1 # amd.com/gpu with the ROCm image; neither with the CPU's.
          startupProbe: # Up to 30 minutes, to download and load.
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 15
            timeoutSeconds: 10
          lifecycle:
            preStop: # SIGTERM closes the port, so the Service must first stop sending to it.
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: models, mountPath: /root/.cache/huggingface }
            - { name: tmp, mountPath: /tmp }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: sapwood-models }
        - name: tmp
          emptyDir: {}
        - name: shm # For tensor parallelism and replicas.
          emptyDir: { medium: Memory, sizeLimit: 2Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: sapwood
spec:
  selector:
    app: sapwood
  ports:
    - { name: http, port: 8000, targetPort: http }
