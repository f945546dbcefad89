import sys

from delegate_sdk.cli import main

sys.exit(main())
