"""lm-eval's own command, with the model `steering` registered: `python -m steering.evals.harness run ...`."""

from lm_eval.__main__ import cli_evaluate

if __name__ == "__main__":
    cli_evaluate()
