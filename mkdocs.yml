site_name: pcformer
site_description: Train predictive-coding Transformers, and compare them with ordinary ones.
strict: true
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The site loads nothing from other hosts.
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: blue grey
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey
      toggle: {icon: material/weather-sunny, name: Switch to light mode}
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
extra_css: [site/style.css]
hooks: [docs/site/equations.py]

markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_overloads: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            line_length: 78

nav:
  - Home: index.md
  - Tutorial: tutorial/first-model.md
  - How-to guides:
      - Train:
          - A language model: how-to/training.md
          - Data: how-to/data.md
          - Conversations: how-to/conversations.md
          - Stop and resume: how-to/runs.md
          - Several devices: how-to/scaling.md
          - Speed and GPUs: how-to/speed.md
          - Without backpropagation: how-to/learning.md
      - Judge a model:
          - Free-energy curves: how-to/reports.md
          - Comparing: how-to/comparing.md
          - Attacks: how-to/robustness.md
          - Robust training: how-to/robust-training.md
      - Published models:
          - Use and fine-tune: how-to/pretrained.md
          - Export: how-to/export.md
          - A memory of errors: how-to/memory.md
      - Other tasks:
          - Classification: how-to/classification.md
          - Translation: how-to/translation.md
          - Streams: how-to/streams.md
      - Your own code:
          - Lightning: how-to/lightning.md
          - Torch: how-to/torch.md
          - A layer: how-to/layers.md
          - A task: how-to/tasks.md
      - Theory:
          - Certificates: how-to/certificates.md
          - Meta-learning: how-to/meta-learning.md
          - Probes: how-to/probes.md
  - Explanations:
      - Predictive coding: explanation/predictive-coding.md
      - The model: explanation/model.md
      - Learning by inference: explanation/learning.md
      - The memory of errors: explanation/memory.md
      - Translation: explanation/translation.md
      - Bounds on the risk: explanation/bounds.md
      - Probes: explanation/probes.md
      - Attacks: explanation/attacks.md
  - Reference:
      - The command line:
          - Commands: reference/commands.md
          - Settings: reference/settings.md
          - Recipes: reference/recipes.md
      - Files and keys:
          - The run folder: reference/run-folder.md
          - File formats: reference/formats.md
          - Metrics: reference/metrics.md
      - Python:
          - The Python API: reference/python.md
          - Classes and functions: reference/api.md
          - The Lightning module: reference/lightning.md
  - Results:
      - Language modelling: reference/results/language.md
      - Fine-tuning: reference/results/fine-tuning.md
      - Robustness: reference/results/robustness.md
      - The attacks themselves: reference/results/attacks.md
      - Learning: reference/results/learning.md
      - The memory of errors: reference/results/memory.md
      - Translation: reference/results/translation.md
      - Streams, bounds and probes: reference/results/studies.md
      - Speed: reference/results/speed.md
      - Full size and faults: reference/results/full-size.md
