"""`python -m sapwood.launch_server`: `sapwood serve`, with SGLang's port and shapes."""

import sys

from sapwood.cli.main import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]], {"port": 30000, "api_style": "sglang"})
