//! Live devices under floods, dying peers, extreme sizes and long use.

mod floods;
mod leaks;
mod limits;
mod peers;
mod process;
#[allow(dead_code)]
#[path = "../device/rig.rs"]
mod rig;
