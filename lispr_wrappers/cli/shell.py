"""Options and error handling that all commands share."""

import ctypes
import os
import reprlib
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

import typer

BAD_INPUT = 2
MAX_ERROR_LENGTH = 2500
MAX_PROBLEM_COUNT = 8
AGENT_HELP = "A saved agent's directory, a zoo agent's name, or user/repo[@revision] on the Hub."

AgentName = Annotated[str, typer.Argument(help=AGENT_HELP)]
FirstSeed = Annotated[int | None, typer.Option(min=0, help="The first episode's seed.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
SourceName = Annotated[
    list[str] | None,
    typer.Option(help="The source as module:attr, imported from the working directory, or a model file. Repeatable."),
]
EnvId = Annotated[str | None, typer.Option(help="A Gymnasium env id.")]
EnvKwargs = Annotated[str | None, typer.Option(help="A YAML mapping that overrides the stored env_kwargs.")]
IsSafe = Annotated[str | None, typer.Option(help="The safety check as module:attr.")]
Threads = Annotated[int, typer.Option(min=1, help="Torch threads. One is fastest for small networks.")]


def make_command_group(description: str) -> typer.Typer:
    """A command with subcommands and plain help."""
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def _print_error(message: str) -> None:
    typer.echo(f"Error: {message[:MAX_ERROR_LENGTH]}{'...' * (len(message) > MAX_ERROR_LENGTH)}", err=True)


def _format_problem(problem: Mapping[str, Any]) -> str:
    location = "".join(f"{part!s:.60}: " for part in problem["loc"])
    actual = "" if problem["type"] in ("missing", "value_error") else f", got {reprlib.repr(problem['input'])}"
    return f"{location}{problem['msg'].removeprefix('Value error, ')}{actual}"


def parse_env_kwargs(text: str | None) -> Any:
    """The value of `--env-kwargs`."""
    from lispr_wrappers.storage.yaml_files import parse_yaml, replace_empty

    return replace_empty(parse_yaml((text or "{}").encode(), "--env-kwargs"), delete_keys=False)


@contextmanager
def command_context(threads: int | None = None) -> Iterator[None]:
    """Redirects standard output to standard error, and reports bad input without a traceback."""
    import gymnasium
    import pydantic

    from lispr_wrappers.sources.source import SourceError

    if threads is not None:
        from lispr_wrappers.recipes.recipe import use_threads

        use_threads(threads)
    standard_output = os.dup(1)
    os.dup2(2, 1)  # Native code and worker processes bypass sys.stdout.
    try:
        with redirect_stdout(sys.stderr):
            yield
    except pydantic.ValidationError as error:
        _print_error("\n".join(map(_format_problem, error.errors()[:MAX_PROBLEM_COUNT])))
        raise typer.Exit(BAD_INPUT) from error
    except (ValueError, TypeError, OSError, EOFError, MemoryError, SourceError, gymnasium.error.Error) as error:
        _print_error("\n".join([str(error), *getattr(error, "__notes__", ())]))
        raise typer.Exit(BAD_INPUT) from error
    except KeyboardInterrupt as error:
        typer.echo("\n".join([str(error) or "Interrupted.", *getattr(error, "__notes__", ())]), err=True)
        raise typer.Exit(128 + getattr(error, "signal_number", signal.SIGINT)) from error
    finally:
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)  # Flush C's buffers before standard output is restored.
        os.dup2(standard_output, 1)
        os.close(standard_output)
