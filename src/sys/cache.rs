//! Hints to the processor's caches. No address can make a prefetch fault.

/// Starts to fetch the line at `address`.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch neither faults nor changes memory.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch neither faults nor changes memory, registers or flags.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Starts to take the line at `address` away from other cores.
#[inline(always)]
pub(crate) fn prefetch_for_writing<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch neither faults nor changes memory, registers or flags. Processors that
    // lack this one, Intel's from Core 2 to Haswell, ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address.addr(), options(nostack, nomem, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch neither faults nor changes memory, registers or flags.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address.addr(), options(nostack, nomem, preserves_flags));
    }
}

/// The ability to drop lines from every cache without waiting for each.
#[derive(Clone, Copy)]
pub(crate) struct Flusher(());

impl Flusher {
    pub const LINE_BYTES: usize = 64;

    /// Nothing on a processor without `clflushopt`.
    pub fn new() -> Option<Self> {
        #[cfg(all(target_arch = "x86_64", not(loom)))]
        {
            use std::arch::x86_64::__cpuid_count;
            // A virtual machine traps each `cpuid`.
            static HAS_IT: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
                __cpuid_count(0, 0).eax >= 7 && __cpuid_count(7, 0).ebx >> 23 & 1 == 1
            });
            if *HAS_IT {
                return Some(Self(()));
            }
        }
        None
    }

    /// Writes back and drops the lines of `bytes` from `offset` of `region`.
    #[inline]
    pub fn flush(self, region: &super::Region, offset: usize, bytes: usize) {
        assert!(offset <= region.len() && bytes <= region.len() - offset);
        #[cfg(target_arch = "x86_64")]
        for line in (offset..offset + bytes).step_by(Self::LINE_BYTES) {
            // SAFETY: the processor has the instruction, the address is mapped, and a flush changes no memory.
            unsafe {
                std::arch::asm!("clflushopt [{}]", in(reg) region.address(line), options(nostack, readonly, preserves_flags));
            }
        }
    }
}
