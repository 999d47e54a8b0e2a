from localrl.cli.main import app

app(prog_name="localrl")
