site_name: pp_bandits
strict: true
use_directory_urls: false
hooks: [scripts/docs_hooks.py]
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 3

# Paths are from the repository's root; see the hook.
nav:
  - Start:
      - README.md
      - docs/tutorial.md
  - Inference:
      - docs/laplace.md
      - docs/compare.md
  - Guides:
      - docs/paper.md
      - docs/data.md
      - docs/sweeps.md
      - docs/trials.md
      - docs/recommender.md
      - docs/extending.md
      - docs/figures.md
  - Results:
      - docs/experiments.md
      - docs/speed.md
      - docs/validation.md
  - Reference:
      - docs/reference.md
      - docs/api.md
      - docs/files.md
      - docs/health.md
      - docs/glossary.md
      - docs/citing.md
      - CHANGELOG.md
      - CONTRIBUTING.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions: [pymdownx.highlight, pymdownx.superfences]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            extensions: [scripts/docs_hooks.py:PlainDefaults]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_members_full_path: true
            show_source: false
