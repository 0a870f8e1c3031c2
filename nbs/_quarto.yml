project:
  type: website
  output-dir: _docs

format:
  html:
    theme: [cosmo, site.scss]
    toc: true
    toc-depth: 2
    html-math-method: mathml # needs no script from elsewhere
    code-copy: hover
    tbl-colwidths: false
    grid: {sidebar-width: 220px, body-width: 960px, margin-width: 160px}

website:
  title: edmsound
  page-navigation: true
  navbar:
    background: primary
    search: true
  sidebar:
    style: docked
    collapse-level: 1

metadata-files: [sidebar.yml] # written by tools/pages.py
