"""`python -m treadle` is the `treadle` command."""

from treadle.cli.main import app

if __name__ == "__main__":
    app(prog_name="treadle")
