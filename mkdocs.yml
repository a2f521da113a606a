site_name: hotloop
strict: true
use_directory_urls: false # so that the built pages open from a folder too
exclude_docs: site/*.py
hooks: [docs/site/hooks.py]
extra_css: [site/style.css]
watch: [src, examples, README.md, CONTRIBUTING.md]
not_in_nav: examples/**
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  palette: { primary: deep orange, accent: deep orange }
  features: [navigation.footer, content.code.copy, search.highlight]

markdown_extensions:
  - toc: { permalink: true, toc_depth: 3 }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/site/live_docstrings.py]
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            docstring_section_style: list
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Home: index.md
  - Installing: installing.md
  - Tutorials: [tutorial-first-agent.md, tutorial-robot.md, tutorial-own-algorithm.md]
  - Concepts: concepts.md
  - Running experiments:
      [training.md, inside-a-run.md, command-line.md, sweeps.md, checkpoints.md, export.md, from-stable-baselines3.md]
  - Algorithms:
      [algorithms.md, dqn.md, ppo.md, sac.md, bc.md, flow.md, mpc.md, hindsight.md, networks.md, baselines.md]
  - Environments: [environments.md, atari.md, simulators.md, ppo-for-robots.md]
  - Robots and datasets: [datasets.md, robot-data.md, imitation.md, guidance.md, your-own-loop.md]
  - Speed and scale: [speed.md, many-runs.md, clusters.md]
  - Writing your own: [your-own-agent.md, cuda-graphs.md, replay.md, planning.md]
  - Troubleshooting: troubleshooting.md
  - Benchmarks: benchmarks.md
  - Glossary: glossary.md
  - API: [api.md]
  - Reference: [limits.md, formats.md, architecture.md, contributing.md]
