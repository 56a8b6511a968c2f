project:
  type: website
format:
  html:
    theme: [default, site.scss]
    toc: true
    toc-expand: 2
    tbl-colwidths: false
    code-overflow: wrap
    html-math-method: mathml  # so that no page needs the network
    grid: {body-width: 900px}
website:
  title: fgnb
  search: {location: sidebar}
  page-navigation: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - {text: The five papers, href: index.ipynb}
      - section: NTS-Net
        contents:
          - ideas/backbones.ipynb
          - ideas/weights.ipynb
          - ideas/precision.ipynb
          - papers/baseline.ipynb
          - ideas/anchors.ipynb
          - ideas/crops.ipynb
          - papers/shared.ipynb
          - ideas/ranking.ipynb
          - ideas/navigator.ipynb
          - papers/nts_net.ipynb
      - section: P2P-Net
        contents:
          - ideas/curriculum.ipynb
          - ideas/alignment.ipynb
          - papers/p2p_net.ipynb
          - ideas/grad_cam.ipynb
          - papers/p2p_net_figures.ipynb
      - section: WS-DAN
        contents:
          - ideas/bap.ipynb
          - ideas/attention_augmentation.ipynb
          - papers/ws_dan.ipynb
          - papers/ws_dan_figures.ipynb
      - section: RARL
        contents:
          - metrics/multilabel.ipynb
          - ideas/reinforce.ipynb
          - ideas/glimpses.ipynb
          - ideas/recurrent_attention.ipynb
          - papers/rarl.ipynb
      - section: RepMet
        contents:
          - ideas/mixture.ipynb
          - ideas/moments.ipynb
          - papers/repmet.ipynb
          - papers/repmet_examples.ipynb
          - papers/repmet_figures.ipynb
          - ideas/rcnn.ipynb
          - ideas/deformable.ipynb
          - ideas/suppression.ipynb
          - papers/repmet_detector.ipynb
          - metrics/detection.ipynb
          - ideas/triplets.ipynb
      - section: Beyond the papers
        contents:
          - ideas/discriminant.ipynb
      - section: Guide
        contents:
          - guide/choosing.md
          - guide/commands.md
          - guide/data.md
          - guide/benchmarks.md
          - guide/recipes.md
          - guide/backbones.md
          - guide/runs.md
          - guide/export.md
          - guide/few_shot.md
          - guide/ablations.md
          - guide/results.md
          - guide/speed.md
          - guide/scale.md
          - guide/api.md
          - guide/adding_a_paper.md
          - guide/developing.md
      - {section: Experiments, contents: experiments/*.ipynb}
      - section: The library
        contents:
          - {section: Data, contents: data/*.ipynb}
          - {section: Formats, contents: data/formats/*.ipynb}
          - {section: Benchmarks, contents: data/benchmarks/*.ipynb}
          - {section: Engine, contents: engine/*.ipynb}
          - {section: Few-shot, contents: few_shot/*.ipynb}
          - {section: Ablation, contents: ablation/*.ipynb}
          - {section: Report, contents: report/*.ipynb}
          - {section: Timing, contents: timing/*.ipynb}
          - {section: Book, contents: book/*.ipynb}
          - metrics/classification.ipynb
          - metrics/localisation.ipynb
          - metrics/jackknife.ipynb
          - papers/catalogue.ipynb
          - api.ipynb
          - model.ipynb
          - cli.ipynb
          - planning.ipynb
          - checking.ipynb
          - comparing.ipynb
          - bench.ipynb
          - notebooks.ipynb
          - settings.ipynb
          - files.ipynb
          - messages.ipynb
