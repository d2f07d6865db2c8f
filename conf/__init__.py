"""The root config, the config groups and the recipes, as YAML."""
