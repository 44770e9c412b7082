"""The `powertrain` command."""
