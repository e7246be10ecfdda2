//! The values that pass between softib and C by a cast, and so must have the same numbers.

use softib::verbs::{AttributeMask, QpState, SendFlags};
use softib::{Access, Mtu, Status};

use super::*;

macro_rules! same_number {
    ($($c:ident = $rust:expr;)*) => {
        #[allow(dead_code, reason = "Rust 1.88 does not count a use in an unnamed constant")]
        const _: () = { $(assert!($rust as u32 == $c);)* };
    };
}

same_number! {
    IBV_WC_SUCCESS = Status::Success;
    IBV_WC_LOC_LEN_ERR = Status::LocalLength;
    IBV_WC_LOC_QP_OP_ERR = Status::LocalQpOperation;
    IBV_WC_LOC_PROT_ERR = Status::LocalProtection;
    IBV_WC_WR_FLUSH_ERR = Status::Flushed;
    IBV_WC_MW_BIND_ERR = Status::WindowBind;
    IBV_WC_BAD_RESP_ERR = Status::BadResponse;
    IBV_WC_LOC_ACCESS_ERR = Status::LocalAccess;
    IBV_WC_REM_INV_REQ_ERR = Status::RemoteInvalidRequest;
    IBV_WC_REM_ACCESS_ERR = Status::RemoteAccess;
    IBV_WC_REM_OP_ERR = Status::RemoteOperation;
    IBV_WC_RETRY_EXC_ERR = Status::RetryExceeded;
    IBV_WC_RNR_RETRY_EXC_ERR = Status::RnrRetryExceeded;
    IBV_WC_REM_ABORT_ERR = Status::RemoteAborted;
    IBV_WC_FATAL_ERR = Status::Fatal;
    IBV_WC_RESP_TIMEOUT_ERR = Status::ResponseTimeout;
    IBV_WC_GENERAL_ERR = Status::General;

    IBV_QPS_RESET = QpState::Reset;
    IBV_QPS_INIT = QpState::Init;
    IBV_QPS_RTR = QpState::Rtr;
    IBV_QPS_RTS = QpState::Rts;
    IBV_QPS_SQD = QpState::Sqd;
    IBV_QPS_SQE = QpState::Sqe;
    IBV_QPS_ERR = QpState::Error;

    IBV_MTU_256 = Mtu::Mtu256.code();
    IBV_MTU_512 = Mtu::Mtu512.code();
    IBV_MTU_1024 = Mtu::Mtu1024.code();
    IBV_MTU_2048 = Mtu::Mtu2048.code();
    IBV_MTU_4096 = Mtu::Mtu4096.code();

    IBV_ACCESS_LOCAL_WRITE = Access::LOCAL_WRITE.bits();
    IBV_ACCESS_REMOTE_WRITE = Access::REMOTE_WRITE.bits();
    IBV_ACCESS_REMOTE_READ = Access::REMOTE_READ.bits();
    IBV_ACCESS_REMOTE_ATOMIC = Access::REMOTE_ATOMIC.bits();
    IBV_ACCESS_MW_BIND = Access::MW_BIND.bits();

    IBV_SEND_FENCE = SendFlags::FENCE.bits();
    IBV_SEND_SIGNALED = SendFlags::SIGNALED.bits();
    IBV_SEND_SOLICITED = SendFlags::SOLICITED.bits();

    IBV_QP_CUR_STATE = AttributeMask::CUR_STATE.bits();
    IBV_QP_EN_SQD_ASYNC_NOTIFY = AttributeMask::EN_SQD_ASYNC_NOTIFY.bits();
    IBV_QP_ACCESS_FLAGS = AttributeMask::ACCESS_FLAGS.bits();
    IBV_QP_PKEY_INDEX = AttributeMask::PKEY_INDEX.bits();
    IBV_QP_PORT = AttributeMask::PORT.bits();
    IBV_QP_QKEY = AttributeMask::QKEY.bits();
    IBV_QP_AV = AttributeMask::AV.bits();
    IBV_QP_PATH_MTU = AttributeMask::PATH_MTU.bits();
    IBV_QP_TIMEOUT = AttributeMask::TIMEOUT.bits();
    IBV_QP_RETRY_CNT = AttributeMask::RETRY_CNT.bits();
    IBV_QP_RNR_RETRY = AttributeMask::RNR_RETRY.bits();
    IBV_QP_RQ_PSN = AttributeMask::RQ_PSN.bits();
    IBV_QP_MAX_QP_RD_ATOMIC = AttributeMask::MAX_QP_RD_ATOMIC.bits();
    IBV_QP_MIN_RNR_TIMER = AttributeMask::MIN_RNR_TIMER.bits();
    IBV_QP_SQ_PSN = AttributeMask::SQ_PSN.bits();
    IBV_QP_MAX_DEST_RD_ATOMIC = AttributeMask::MAX_DEST_RD_ATOMIC.bits();
    IBV_QP_DEST_QPN = AttributeMask::DEST_QPN.bits();
}
