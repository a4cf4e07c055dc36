"""Succeeds if the server that `entrypoint.py` started is healthy, whichever port it was given."""

import sys
import tempfile
from http.client import HTTPConnection
from pathlib import Path

ADDRESS_FILE = Path(tempfile.gettempdir()) / "sapwood-address"

if __name__ == "__main__":
    try:
        address = ADDRESS_FILE.read_text() if ADDRESS_FILE.exists() else "127.0.0.1 8000"
        host, port = address.split()
        connection = HTTPConnection(host, int(port))
        connection.request("GET", "/health")
        status = connection.getresponse().status
    except OSError as error:
        sys.exit(f"the server did not answer: {error}")
    sys.exit(None if status == 200 else f"/health answered {status}")
