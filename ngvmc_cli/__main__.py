"""`python -m ngvmc_cli`, which job scripts use so that they need no PATH."""

from ngvmc_cli.cli.main import main

main(prog_name="ngvmc")
