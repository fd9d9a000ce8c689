"""`python -m lispr_wrappers` is `lispr`."""

from lispr_wrappers.cli import main

if __name__ == "__main__":
    main(prog_name="lispr")
