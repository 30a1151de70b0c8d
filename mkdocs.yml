site_name: jaxops
site_description: Train embedding tables in JAX at the cost of the batch
use_directory_urls: false # so that the built site can be read from disk

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
extra_css:
  - theme/extra.css
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocs-jupyter:
      include: ["*.ipynb"]
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            extensions: [docs/theme/docstrings.py]
            filters: ["!^_", "!^tree_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - Getting started:
      - index.md
      - getting-started.md
  - Guides:
      - Training:
          - training-loop.md
          - frameworks.md
          - keras.md
          - numpyro.md
          - optimizers.md
          - slow-steps.md
          - pitfalls.md
          - recipes.md
          - precision.md
          - devices.md
      - Ids and serving:
          - tables.md
          - pipeline.md
          - retrieval.md
          - serving.md
          - deltas.md
      - Paddle's operators:
          - migrating.md
          - assignment.md
          - tensors.md
  - Concepts:
      - concepts.md
      - glossary.md
  - Notebooks:
      - notebooks/1_operators.ipynb
      - notebooks/2_sparse_training.ipynb
      - notebooks/3_log_quantization.ipynb
      - notebooks/4_inside_a_primitive.ipynb
      - notebooks/5_a_tables_life.ipynb
  - Reference:
      - API:
          - reference/training.md
          - reference/optim.md
          - reference/frameworks.md
          - reference/lookups.md
          - reference/selected-rows.md
          - reference/ids.md
          - reference/serving.md
          - reference/tensors.md
          - reference/paddle-files.md
      - Rules and limits:
          - reference/sparse-gradients.md
          - reference/catching-up.md
          - reference/findings.md
          - reference/indices.md
          - reference/differences.md
          - cpu.md
          - gpu.md
      - Measurements and releases:
          - benchmarks.md
          - changelog.md
  - Internals:
      - architecture.md
