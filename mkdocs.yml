site_name: sam_optax
site_description: Sharpness-aware minimisation for JAX, as Optax transformations
exclude_docs: |
  *.py
  __pycache__/
watch: [sam_optax]
hooks: [docs/plugins/formulas.py, docs/plugins/reference.py, docs/plugins/clone_links.py]
extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # Web fonts would need the network.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Switch to dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Switch to light mode }

markdown_extensions:
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search:
      # So that `looksam` finds `sam_optax.looksam`.
      separator: '[\s\-,:=()\[\]`"/.]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/plugins/docstrings.py]
            docstring_section_style: list
            heading_level: 3
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - How SAM works: concepts.md
  - Get started:
      - A training step: guides/training.md
      - Choose a method and rho: guides/choosing.md
      - A radius that steers itself: guides/auto-radius.md
      - Where SAM does not help: guides/when-not.md
      - Troubleshooting: guides/troubleshooting.md
  - Your library:
      - Flax: guides/flax.md
      - Keras: guides/keras.md
      - Equinox, Haiku and other optimisers: guides/recipes.md
      - Other people's trainers: guides/trainers.md
      - A loop of your own: guides/own-loop.md
      - Move from another SAM: guides/migration.md
  - Larger runs:
      - Several devices: guides/data-parallel.md
      - Mixed precision: guides/precision.md
      - Checkpoints: guides/checkpoints.md
  - Do more:
      - Fine-tune a pretrained model: guides/fine-tuning.md
      - Language models: guides/language-models.md
      - Train once, then prune or round: guides/compression.md
      - Write your own method: guides/extending.md
  - Analysis:
      - Measure sharpness: analysis/index.md
      - Does SAM find a flatter minimum?: analysis/sgd-vs-sam.md
      - Choose k from drift: analysis/drift.md
  - Results:
      - A radius that steers itself: results/auto-radius.md
      - CIFAR-100: results/cifar.md
      - A tuned SAM on small tasks: results/accuracy.md
      - Forecasting with SAMformer: results/forecasting.md
      - Pretrained models: results/fine-tuning.md
      - Language models: results/language-models.md
      - Compression: results/compression.md
      - Speed and memory: results/speed.md
      - GPUs and TPUs: results/accelerators.md
      - LookSAM with only rho to tune: results/calibration.md
      - The papers' figures: results/paper-figures.md
      - The cost of the Hessian's measures: results/hessian.md
  - Reference:
      - Training: api/training.md
      - Methods: api/methods.md
      - Ascents and masks: api/ascents.md
      - Compressors: api/compression.md
      - The frame: api/frame.md
      - State: api/state.md
      - Warnings: api/warnings.md
      - Analysis: api/analysis.md
  - Development: development.md
