"""The script that a command runs when it is given a config file. Its arguments are flags and overrides."""

import argparse

from powertrain.flags import add_arguments

if __name__ == "__main__":
    parser = add_arguments(argparse.ArgumentParser(prog="powertrain run"))
    parser.add_argument("config", metavar="CONFIG")
    parser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="such as optimizer.lr=3e-4")
    arguments = parser.parse_intermixed_args()

    from powertrain.config.build import run_config  # after --help, which needs no torch

    run_config(arguments.config, arguments.overrides)
