site_name: noisytorch
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
nav:
  - Start:
      - index.md
  - Guides:
      - Crossbar chips:
          - devices.md
          - cells.md
          - precondition.md
      - Noisy neurons:
          - wrapping.md
          - calibrating.md
          - predicting.md
          - mitigating.md
          - photonics.md
          - fitting.md
      - Judge and improve a design:
          - evaluating.md
          - tolerances.md
          - cost.md
          - planning.md
      - Training:
          - training.md
      - Other hardware:
          - extending.md
          - bistable.md
  - Reference:
      - api.md
  - Background:
      - results.md
      - speed.md
      - peers.md
      - layers-theory.md
      - paper-layers.md
      - bistable-theory.md
      - paper-bistable.md
      - architecture.md
