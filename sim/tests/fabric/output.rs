//! The page, and what a seed decides.

use softib_sim::fabric::Scenario;

use crate::report;

#[test]
fn the_same_seed_gives_the_same_bytes_and_another_does_not() {
    let output = |seed| {
        let report = include_str!("format-1.toml").parse::<Scenario>().unwrap().run(seed);
        format!("{:?}", report.variants) + report.html().to_string().split_once("<main>").unwrap().1
    };
    assert!(output(7) == output(7) && output(7) != output(8));
}

#[test]
fn the_page_has_a_map_and_charts_and_keeps_text_as_text() {
    let report = report(
        "about = \"<script>alert('&')</script>\\u001b[2J\"
        topology = { kind = 'switch', hosts = 4 }
        workload.w = { kind = 'incast', from = 'h1..h2', to = 'h0', size = '1MiB' }",
        1,
    );
    let page = report.html().to_string();
    assert!(page.contains("&#60;script&#62;alert(&#39;&#38;&#39;)"));
    assert!(["<script", "http", "src=", "url("].map(|it| page.matches(it).count()) == [0, 1, 0, 0]);
    assert!(!report.to_string().contains('\x1b'));
    let links =
        ["load5", "load3", "load0"].map(|it| page.matches(&format!("<path class='{it}'")).count());
    assert_eq!(links, [1, 2, 1]);
    for line in ["w", "h1 → h0", "h2 → h0", "s0 → h0"] {
        assert!(page.contains(&format!("<title>{line}</title></polyline>")), "{line}");
    }
}
