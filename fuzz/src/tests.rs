//! Every target over its seeds, over every input that ever crashed it, and over some noise.

use std::fs;
use std::path::Path;

macro_rules! replay {
    ($($target:ident),+) => {$(
        #[test]
        fn $target() {
            replay(concat!("seeds/", stringify!($target)), crate::$target);
            let mut rng = fastrand::Rng::with_seed(1);
            for len in 0..300 {
                let mut input = vec![0; 2 * len];
                rng.fill(&mut input);
                crate::$target(&input);
            }
        }
    )+};
}

replay!(capture, cm, frame, packet, round_trip, settings, stateful);

#[test]
fn capture_over_all_captures() {
    replay("../tests/captures", crate::capture);
}

fn replay(directory: &str, target: fn(&[u8])) {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join(directory);
    let paths: Vec<_> = fs::read_dir(directory).unwrap().map(|it| it.unwrap().path()).collect();
    assert!(!paths.is_empty());
    for path in paths {
        println!("{}", path.display());
        target(&fs::read(path).unwrap());
    }
}
