"""`python -m jaxnorm`: checks every layer on the device at hand, and exits with 1 on a failure."""

import sys

from jaxnorm._self_check import main

if __name__ == "__main__":
    sys.exit(main())
