import sys

from thinwire._cli import main

sys.exit(main())
