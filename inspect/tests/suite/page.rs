//! The HTML report.

use softib_wire::cm::{Message, RejectReason};

use crate::script::*;

#[test]
fn a_finding_has_a_ladder_and_its_flow_a_plot() {
    let page = read(&capture("rc-loss-send-seq-nak")).html("loss").to_string();
    assert_eq!(page.matches("class=cited").count(), 3);
    for words in ["NAK 0x000102: PSN sequence error", "0x000102 again", "4 retransmissions"] {
        assert!(page.contains(words), "{words}");
    }
    assert!(page.contains("aria-label='PSN over time'"));
    for fetch in ["<script", "<link", "src=", "url(", "http:", "https:"] {
        assert!(!page.contains(fetch), "{fetch}");
    }
}

#[test]
fn text_from_a_capture_stays_text() {
    const MARKUP: &str = "</p><script>\x1b[2J";
    let Message::Rej(mut rej) = message_in("cm-reject-no-listener", 2) else { panic!() };
    rej.reason = RejectReason::CONSUMER;
    rej.private_data[..MARKUP.len()].copy_from_slice(MARKUP.as_bytes());
    let report = Script::default().cm(b_to_a(), Message::Rej(rej)).report();
    let page = report.html("</title><script>").to_string();
    assert!(page.contains("&#60;/p&#62;&#60;script&#62;") && !page.contains("<script"));
    assert!(report.to_string().contains(r"\x1b[2J"));
}
