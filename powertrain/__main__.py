import sys

from powertrain.cli.main import main

sys.exit(main())
