"""The layout of a command's --help."""

from typing import Any

from typer.core import TyperCommand


class Command(TyperCommand):
    """Lists flags under their headings, which typer does only in its slower, boxed layout."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*(metavar for metavar, _ in self._arguments()), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = {"Arguments": self._arguments(), "Options": []}
        general = []
        for flag in self.get_params(ctx):
            if flag.param_type_name == "option" and (row := flag.get_help_record(ctx)):
                if flag.name in ("json", "debug", "help"):
                    general.append(row)
                else:
                    heading = getattr(flag, "rich_help_panel", None) or "Options"
                    sections.setdefault(heading, []).append(row)
        for heading, rows in (sections | {"Every command": general}).items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)

    def _arguments(self) -> list[tuple[str, str]]:
        given = (each for each in self.params if each.param_type_name == "argument")
        return [(str(each.metavar), getattr(each, "help", "")) for each in given]
