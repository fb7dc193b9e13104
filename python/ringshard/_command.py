"""The `ringshard` command. Supervisor and workers run this file by itself, so that they start quickly."""

import importlib
import signal
import sys


def main() -> int:
    # The command handles signals as a program of its own would.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if __package__:
        native = importlib.import_module("._native", __package__)
    else:
        sys.path.append(__file__.rpartition("/")[0])
        native = importlib.import_module("_native")
    native.set_program(sys.executable, ["-I", "-S", __file__])
    return int(native.main(["ringshard", *sys.argv[1:]]))


if __name__ == "__main__":
    raise SystemExit(main())
