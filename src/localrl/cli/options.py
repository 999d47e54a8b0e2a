"""Arguments that several commands take."""

from typing import Annotated

import typer

RecipeArgument = Annotated[str, typer.Argument(metavar="RECIPE", help="A bundled recipe's name, or a YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe, such as grpo.steps=20.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of the text.")]
EndpointModel = Annotated[str | None, typer.Option(help="The model's name, at an endpoint that has several.")]
EndpointKey = Annotated[str | None, typer.Option(help="The variable that holds the endpoint's key.")]
