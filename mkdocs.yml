site_name: PatchID
strict: true
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2

nav:
  - Overview: index.md
  - tutorial.md
  - how-it-works.md
  - Guides:
      - prepare.md
      - anonymization.md
      - simulation.md
      - scoring.md
      - evaluation.md
      - coordinator.md
      - site.md
  - Reference:
      - privacy.md
      - benchmarks.md
      - cli.md
      - python.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true

plugins:
  - search
  - gen-files:
      scripts: [tools/generate_references.py]
  - mkdocstrings:
      handlers:
        python:
          paths: [api, common, client, server, simulations]
          options:
            heading_level: 3
            members_order: source
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            docstring_section_style: list
