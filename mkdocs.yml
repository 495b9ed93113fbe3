site_name: jaxnorm
site_description: Accurate, fast, drop-in normalization layers for JAX and Flax
site_dir: build/site
strict: true
# So that the built site can be read from disk, with no server.
use_directory_urls: false

nav:
  - index.md
  - tutorial.md
  - Switching:
      - flax.md
      - pytorch.md
      - adoption.md
      - fuse.md
  - Using:
      - layers.md
      - functions.md
      - running-statistics.md
      - distribution.md
      - gradient-checking.md
  - Recipes:
      - transformers.md
      - vision.md
      - export.md
      - onnx.md
  - Reference:
      - api.md
      - accuracy.md
      - performance.md
      - devices.md
      - architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [jaxnorm]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {returns_multiple_items: false}
            docstring_section_style: list
            extensions: [docs/hooks.py]
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
