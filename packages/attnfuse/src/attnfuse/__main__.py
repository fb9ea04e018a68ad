import sys

from attnfuse_cli import main

sys.exit(main())
