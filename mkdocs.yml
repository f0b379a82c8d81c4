site_name: Perdure
use_directory_urls: false  # so that the pages open from a disk
theme:
  name: readthedocs
  highlightjs: false  # it would be loaded from another host
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false}
            extensions: [docs/griffe_parts.py, unpack_typeddict]
            heading_level: 3
            inherited_members: true
            filters: ["!^_", "!^model_config$"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false

nav:
  - Perdure: index.md
  - Start: [tutorial.md, concepts.md]
  - Agents: [agents.md, tools.md, models.md, budgets.md, context.md, memory.md, permissions.md, approvals.md, doubt.md, effects.md, skills.md, mcp.md, tool-search.md, workspace.md, sandbox.md, file-undo.md]
  - Applications: [replies.md, many-users.md, channels.md, long-work.md, tasks.md, jobs.md, tables.md, importing.md]
  - Serving: [gateway.md, sign-in.md, front-ends.md, console.md, cli.md, temporal.md]
  - Operating: [guarantees.md, record.md, deploying.md, runbook.md, encryption.md, erasing.md, metrics.md, performance.md]
  - Reference: [reference-agents.md, reference-tools.md, reference-effects.md, reference-client.md, reference-serving.md, reference-operations.md, reference.md]
  - Contributing: [contributing.md, architecture.md]
