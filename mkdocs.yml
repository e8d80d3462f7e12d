site_name: psenet
site_description: A distributed training launcher for PaddlePaddle, with restarts, exact resumes and the PSENet text detector
site_dir: build/site
use_directory_urls: false # so that the site opens from disk
exclude_docs: /tools/
hooks: [docs/tools/hooks.py]

nav:
  - Home: index.md
  - Install: install.md
  - The launcher:
      - Run your own loop or script: own-loop.md
      - Train a task: own-model.md
      - Watch a run: watching.md
      - Stop and resume: resuming.md
      - Use several GPUs or machines: distributed.md
      - Train on nodes that come and go: elastic.md
      - Save to object storage: object-storage.md
      - Train on Kubernetes: kubernetes.md
  - The text detector:
      - From a PDF to text: tutorial.md
      - Predict and export: inference.md
      - Use the builtin model: builtin.md
      - Prepare your data: data.md
      - Train: training.md
      - Choose a recipe: recipes.md
      - Write a config: config-example.md
      - Evaluate a model: evaluation.md
      - Customise data and the backbone: customising.md
      - Add a detector, backbone or format: extending.md
      - Come from PaddleOCR or the original: migrating.md
  - Reference:
      - Command line: cli.md
      - Python API: api.md
      - Config keys: config.md
      - Label formats: formats.md
      - The run folder: run-folder.md
      - Platforms and data loading: platforms.md
      - Troubleshoot: troubleshooting.md
  - Explanation:
      - How PSENet and DBNet work: detectors.md
      - Failures and exact resumes: failures.md
      - Performance: performance.md
      - Architecture: architecture.md

theme:
  name: material
  font: false # no requests to other sites
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [griffe_sphinx] # reads the `#:` comments on fields
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
