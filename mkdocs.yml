site_name: convlib
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: "*.py*"
nav:
  - index.md
  - getting-started.md
  - scipy.md
  - migrating.md
  - Guide:
      - padding.md
      - shapes.md
      - gradients.md
      - accuracy.md
      - layers.md
      - ops.md
  - Other arrays:
      - gpu.md
      - pytorch.md
      - freeze.md
      - dask.md
  - reference.md
  - Development:
      - performance.md
      - architecture.md
      - error-bounds.md
      - gpu-development.md
      - packaging.md
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false
            extensions: [docs/docstrings.py]
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
