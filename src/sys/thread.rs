//! Facts about the calling thread.

/// Whether this is the thread with which the process began.
pub fn is_main_thread() -> bool {
    nix::unistd::gettid() == nix::unistd::getpid()
}
