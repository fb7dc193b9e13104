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

/// Whether prefetches of many pages should be issued together. On AMD's Zen that lets their walks of the page tables overlap. On
/// Intel's Ice Lake it makes a push slower, and all Intel cores are taken to be alike.
#[cfg(any(feature = "shard", loom))]
pub(crate) fn prefers_bursts() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        // A virtual machine traps each `cpuid`.
        static IS_INTEL: std::sync::LazyLock<bool> =
            std::sync::LazyLock::new(|| std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Genu");
        !*IS_INTEL
    }
    #[cfg(not(target_arch = "x86_64"))]
    true
}

/// Whether [`copy_bypassing`] differs from a plain copy.
pub(crate) const CAN_BYPASS: bool = cfg!(all(target_arch = "x86_64", not(loom)));

/// Copies with non-temporal stores, which go to memory without fetching their lines. They are ordered after earlier
/// stores and before later ones, as ordinary stores are.
pub(crate) fn copy_bypassing(into: &mut [u8], from: &[u8]) {
    const LINE_BYTES: usize = 64;
    assert_eq!(into.len(), from.len());
    let head_bytes =
        if CAN_BYPASS { into.as_ptr().align_offset(LINE_BYTES).min(into.len()) } else { into.len() };
    let ((head, into), (from_head, from)) = (into.split_at_mut(head_bytes), from.split_at(head_bytes));
    let ((lines, tail), (from_lines, from_tail)) =
        (into.as_chunks_mut::<LINE_BYTES>(), from.as_chunks::<LINE_BYTES>());
    head.copy_from_slice(from_head);
    tail.copy_from_slice(from_tail);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE2. Each line is 4 vectors long, and those of `lines` are aligned. The last fence
    // comes before anything else can reach them.
    unsafe {
        use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
        _mm_sfence();
        for (line, from) in lines.iter_mut().zip(from_lines) {
            let (line, from) = (line.as_mut_ptr().cast::<__m128i>(), from.as_ptr().cast::<__m128i>());
            (0..4).for_each(|index| _mm_stream_si128(line.add(index), _mm_loadu_si128(from.add(index))));
        }
        _mm_sfence();
    }
    #[cfg(not(target_arch = "x86_64"))]
    lines.copy_from_slice(from_lines);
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

#[cfg(all(test, not(loom)))]
mod tests {
    #[test]
    fn a_bypassing_copy_writes_its_bytes_and_no_others_at_any_alignment() {
        let from = Vec::from_iter((0..400_u32).map(|index| (index % 251) as u8 + 1));
        for (start, bytes) in
            (0..64).flat_map(|start| [0, 1, 63, 64, 65, 200, 333].map(|bytes| (start, bytes)))
        {
            let (mut into, mut expected) = ([0; 400], [0; 400]);
            super::copy_bypassing(&mut into[start..][..bytes], &from[3..][..bytes]);
            expected[start..][..bytes].copy_from_slice(&from[3..][..bytes]);
            assert_eq!(into, expected);
        }
    }
}
