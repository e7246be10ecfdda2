//! nftables rules on the lab's cable, to lose and to count RoCEv2 packets.

use std::process::Command;

use crate::{Host, Process};

/// Rules that last until this is dropped.
pub struct Cable(());

impl Cable {
    /// Starts with no rules.
    pub fn clean() -> Self {
        crate::host::require_lab();
        nft("table bridge cable {
            chain rxe {}
            chain softib {}
            chain arriving { type filter hook prerouting priority 0; iifname cable2 jump rxe; }
            chain leaving { type filter hook postrouting priority 0; oifname cable2 jump softib; }
        }");
        Self(())
    }

    /// Counts the packets from `sender` that fit `filter`, an nftables expression.
    pub fn count(&self, name: &str, sender: Host, filter: &str) {
        self.add(name, sender, filter, "continue");
    }

    /// Counts and drops the packets from `sender` that fit `filter`.
    pub fn lose(&self, name: &str, sender: Host, filter: &str) {
        self.add(name, sender, filter, "drop");
    }

    /// How many packets the rules called `name` have met.
    pub fn packets(&self, name: &str) -> u64 {
        let listing = nft(&format!("list counter bridge cable {name}"));
        let mut words = listing.split_whitespace().skip_while(|&word| word != "packets");
        words.nth(1).and_then(|count| count.parse().ok()).expect("a packet count")
    }

    fn add(&self, name: &str, sender: Host, filter: &str, verdict: &str) {
        let chain = if let Host::Rxe(_) = sender { "rxe" } else { "softib" };
        nft(&format!(
            "add counter bridge cable {name}
            add rule bridge cable {chain} udp dport 4791 {filter} counter name {name} {verdict}"
        ));
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        Process::spawn(Command::new("nft").arg("delete table bridge cable")).wait();
    }
}

fn nft(script: &str) -> String {
    Process::spawn(Command::new("nft").arg(script)).finish()
}
