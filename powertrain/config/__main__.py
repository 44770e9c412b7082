"""What stands for the script when a command is given a config file: its arguments are flags and overrides."""

import argparse
import sys

from powertrain.config.build import build_runner
from powertrain.config.read import read_config
from powertrain.flags import add_arguments

if __name__ == "__main__":
    parser = add_arguments(argparse.ArgumentParser(prog="powertrain run"))
    parser.add_argument("config", metavar="CONFIG")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as optimizer.lr=3e-4")
    arguments = parser.parse_intermixed_args(sys.argv[1:])
    build_runner(read_config(arguments.config, arguments.overrides)).run()
