"""The command group and the entry point, which reports an error as one line on standard error."""

import sys
from typing import NoReturn

import click

from layerserve.cli.edit import convert, edit, weights
from layerserve.cli.info import config, profile, summary
from layerserve.cli.install import compile_kernels, example
from layerserve.cli.predict import predict
from layerserve.cli.push import push
from layerserve.cli.serve import serve
from layerserve.cli.training import evaluate, fit
from layerserve.errors import LayerserveError
from layerserve.utils.formatting import escape_unprintable

INTERRUPTED_EXIT_CODE = 130  # 128 + SIGINT


class OrderedGroup(click.Group):
    """A group whose help lists the commands in registration order, instead of alphabetically."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    "layerserve",
    cls=OrderedGroup,
    commands=[
        *(serve, push, summary, predict, evaluate, fit, edit, convert),
        *(config, weights, profile, example, compile_kernels),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110, "show_default": True},
)
@click.version_option(package_name="layerserve", message="%(prog)s %(version)s")
def command_group() -> None:
    """Serve, run and train TensorFlow.js and Keras models, with no TensorFlow."""


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments`, by default `sys.argv`. Exit with 2 for a usage error, and 1 for other errors."""
    try:
        command_group.main(arguments, prog_name="layerserve", standalone_mode=False, auto_envvar_prefix="LAYERSERVE")
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        _exit_with_error(error.format_message(), error.exit_code)
    except click.Abort:
        _exit_with_error("interrupted", INTERRUPTED_EXIT_CODE)
    except LayerserveError as error:
        _exit_with_error(str(error))
    except MemoryError:
        _exit_with_error("out of memory")
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))


def _exit_with_error(message: str, exit_code: int = 1) -> NoReturn:
    click.echo(f"error: {escape_unprintable(' '.join(message.splitlines()))}", err=True)
    sys.exit(exit_code)
