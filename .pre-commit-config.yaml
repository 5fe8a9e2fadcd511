repos:
  - repo: local
    hooks:
      - id: checks
        name: ruff, flake8, purity and mypy
        entry: python3 ci/do.py check
        language: system
        files: (\.py|pyproject\.toml)$
        pass_filenames: false
