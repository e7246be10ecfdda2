//! rdma-core's own test suite, unpatched, from Debian's `python3-pyverbs`.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::Duration;

use softib_interop::{Host, Process, scratch};

/// The tests that pass on Linux 6.12's rxe.
const BASELINE: &str = include_str!("../../rdma-core-passing-on-rxe.txt");
const AT_LEAST: usize = 115;

#[test]
#[ignore = "needs tests/interop/run"]
fn the_suite_passes() {
    // Debian compresses most files. The vendors' tests are left out.
    let unpack = "cp -r /usr/share/doc/rdma-core/tests . && gunzip tests/*.gz &&
        rm tests/test_mlx5* tests/test_efa* tests/test_cuda*";
    let folder = scratch();
    Process::spawn(Command::new("sh").current_dir(&folder).args(["-c", unpack])).finish();

    let mut python = Host::Loopback.command("python3");
    python.current_dir(&folder).args([
        "tests/run_tests.py",
        "-v",
        "--dev",
        "softib0",
        "--gid",
        "1",
    ]);
    let output = Process::spawn(&mut python).with_limit(Duration::from_secs(300)).finish();

    let passed = passed(&output);
    let missing: Vec<_> = BASELINE.lines().filter(|test| !passed.contains(*test)).collect();
    assert!(missing.is_empty(), "these did not pass: {missing:#?}");
    assert!(passed.len() >= AT_LEAST, "only {} passed", passed.len());
    println!("{} passed", passed.len());
}

/// Each test's report starts with `name (tests.module.Class.name)`. The suite succeeded, so a test
/// passed unless its report says that it was skipped.
fn passed(output: &str) -> BTreeSet<String> {
    let reports = output.split(" (tests.").skip(1).filter(|report| !report.contains("skipped "));
    reports.filter_map(|report| Some(format!("tests.{}", report.split_once(')')?.0))).collect()
}
