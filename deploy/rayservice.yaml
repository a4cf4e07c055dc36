# Replicas on KubeRay, one GPU each. Install KubeRay's operator, push an image, name it below, and:
#   kubectl create secret generic sapwood --from-literal=api-key="$(openssl rand -hex 24)"
#   kubectl apply -f deploy/rayservice.yaml
# The Service sapwood-serve-svc then spreads requests over the proxies, at port 8000.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: sapwood
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: sapwood
        import_path: sapwood.cli.ray_serve:build_app
        route_prefix: /
        args:
          model: Qwen/Qwen3-0.6B
          device: cuda  # The head has no GPU, and there may be no worker yet.
          max-model-len: 8192
          min-replicas: 2
          max-replicas: 8
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: { mode: token } # KubeRay makes the secret.
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: ray-head
              image: sapwood:cuda13
              env: &environment # Any node may be the one that builds the application.
                - name: SAPWOOD_API_KEY
                  valueFrom:
                    secretKeyRef: { name: sapwood, key: api-key }
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: { name: sapwood, key: hf-token, optional: true }
              ports:
                - { name: gcs-server, containerPort: 6379 }
                - { name: dashboard, containerPort: 8265 }
                - { name: serve, containerPort: 8000 }
              resources:
                requests: { cpu: "2", memory: 8Gi }
                limits: { memory: 8Gi }
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            # 30 s for running requests, and 30 s for the cache's last writes.
            terminationGracePeriodSeconds: 60
            containers:
              - name: ray-worker
                image: sapwood:cuda13
                env: *environment
                readinessProbe: # KubeRay's own needs wget, which the image lacks.
                  httpGet: { path: /-/healthz, port: 8000 }
                  periodSeconds: 5
                  failureThreshold: 1
                resources:
                  requests: { cpu: "4", memory: 16Gi }
                  limits:
                    memory: 16Gi
                    nvidia.com/gpu: 1
