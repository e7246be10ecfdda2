//! Attaching UD queue pairs to multicast groups. RoCE has no use for the LID.

use softib::Gid;

use crate::abi::*;
use crate::entry::{Errno, Required, entry};
use crate::object::Object;
use crate::qp::Qp;

entry! {
    fn ibv_attach_mcast(qp: *mut ibv_qp, gid: Option<&ibv_gid>, _lid: u16) -> Errno {
        Ok(Object::<Qp>::find(qp)?.qp.attach_multicast(Gid(gid.required("gid")?.raw))?)
    }

    fn ibv_detach_mcast(qp: *mut ibv_qp, gid: Option<&ibv_gid>, _lid: u16) -> Errno {
        Ok(Object::<Qp>::find(qp)?.qp.detach_multicast(Gid(gid.required("gid")?.raw))?)
    }
}
