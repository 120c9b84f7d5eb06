"""The `tff-jax` command. A subcommand imports the learning layer only when it runs."""

import os
import sys
import warnings
from collections.abc import Sequence

import click

from tff_jax._cli import files, results, sites, sweep, train
from tff_jax._cli.output import one_line
from tff_jax._support.checks import Unsuitable

_EXPLAINED = ValueError, TypeError, OSError, ImportError, RuntimeError, UserWarning


@click.group(
    commands=[
        train.train,
        sweep.sweep,
        results.predict,
        results.evaluate,
        files.plot,
        files.inspect,
        files.run,
        files.export,
        sites.provision,
        sites.site,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="tff-jax")
def command() -> None:
    """Train federated models, use them, and run saved TFF computations.

    Set TFF_JAX_TRACEBACK=1 to see where an error came from.
    """


def main(args: Sequence[str] | None = None) -> int:
    def show_warning(message: object, *_: object) -> None:
        click.echo(f"Warning: {one_line(message)}", err=True)

    with warnings.catch_warnings():
        warnings.showwarning = show_warning  # type: ignore[assignment]
        try:
            return command.main(args, "tff-jax", standalone_mode=False) or 0
        except click.exceptions.NoArgsIsHelpError as error:
            click.echo(error.format_message())
            return 0
        except click.ClickException as error:
            problem, status = error.format_message(), error.exit_code
        except click.Abort:
            problem, status = "Interrupted. A run goes on if you give the same command again.", 130
        except Exception as error:
            if os.environ.get("TFF_JAX_TRACEBACK"):
                raise
            problem, status = _describe(error), 2 if isinstance(error, Unsuitable) else 1
    print(f"Error: {one_line(problem)}", file=sys.stderr)
    return status


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    if "Lower the batch size" in str(error):
        return str(error)
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        return f"Out of memory. Use smaller batches, fewer steps or fewer clients a round. {error}"
    is_ours = isinstance(error, _EXPLAINED)
    return str(error) if is_ours else f"{type(error).__name__}: {error}"
