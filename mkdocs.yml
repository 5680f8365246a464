site_name: trainwire
strict: true
use_directory_urls: false  # so that the built site opens from a folder
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
validation:
  links: {anchors: warn, unrecognized_links: warn, absolute_links: warn}
hooks: [scripts/mkdocs_hook.py]
markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.superfences:
      custom_fences:
        - {name: mermaid, class: mermaid, format: !!python/name:pymdownx.superfences.fence_code_format ""}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            filters: public
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            show_signature_annotations: true
            line_length: 76
nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
  - Where to train:
      - ssh.md
      - slurm.md
      - kubernetes.md
      - ray.md
      - gpus.md
      - files.md
      - results.md
      - firewalls.md
      - security.md
  - Bring your job:
      - your-command.md
      - resuming.md
      - from-torchrun.md
      - from-ray.md
      - launchers.md
  - Write your job:
      - trainer.md
      - frameworks.md
      - checkpoints.md
      - faults.md
      - progress.md
  - Watch and mend:
      - watching.md
      - doctor.md
      - stuck.md
      - slow.md
      - wrong.md
      - check.md
  - Reference:
      - Commands: commands.md
      - api.md
      - configuration.md
      - Error codes: errors.md
      - formats.md
      - ray-differences.md
  - The project:
      - performance.md
      - tested.md
      - architecture.md
      - contributing.md
