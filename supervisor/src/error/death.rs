//! Why a guest ended before it was asked to.

/// The unexpected end of a guest.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Death {
    /// The cause, as far as the host can tell.
    pub cause: DeathCause,
    /// What happened. The last lines of the guest's console may follow, escaped.
    pub message: String,
}

impl Death {
    /// Describes a guest that is gone, for a caller that does not know the cause.
    pub fn ended(message: impl Into<String>) -> Self {
        Self {
            cause: DeathCause::Ended,
            message: message.into(),
        }
    }
}

/// The cause of a [`Death`]. Most come from the guest's console, which guest root can write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeathCause {
    /// The guest had too little memory.
    OutOfMemory,
    /// The guest's kernel panicked.
    KernelPanic,
    /// A program in the guest shut it down.
    PoweredOff,
    /// The guest crashed or stopped answering, and its console does not say why.
    Unknown,
    /// The sandbox was ended while the caller still waited for it.
    Ended,
}

impl DeathCause {
    pub(super) fn code(self) -> &'static str {
        match self {
            Self::OutOfMemory => "guest_out_of_memory",
            Self::KernelPanic => "guest_kernel_panic",
            Self::PoweredOff => "guest_powered_off",
            Self::Unknown => "guest_died",
            Self::Ended => "sandbox_ended",
        }
    }
}
