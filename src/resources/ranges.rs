//! Inclusive ranges that are sorted, and neither overlap nor touch.

pub(super) type Span = [u64; 2];

/// Puts any ranges in that form. Sorted runs are merged in linear time.
pub(super) fn normalise(spans: &mut Vec<Span>) {
    spans.sort();
    spans.dedup_by(|next, last| {
        let joins = next[0] <= last[1].saturating_add(1);
        last[1] = if joins { last[1].max(next[1]) } else { last[1] };
        joins
    });
}

pub(super) fn contains(ours: &[Span], theirs: &[Span]) -> bool {
    let mut ours = ours.iter().peekable();
    theirs.iter().all(|span| {
        while ours.next_if(|own| own[1] < span[0]).is_some() {}
        ours.peek().is_some_and(|own| own[0] <= span[0] && span[1] <= own[1])
    })
}

pub(super) fn add(ours: &mut Vec<Span>, theirs: &[Span]) {
    if !contains(ours, theirs) {
        ours.extend_from_slice(theirs);
        normalise(ours);
    }
}

pub(super) fn subtract(ours: &mut Vec<Span>, theirs: &[Span]) {
    let (mut left, mut theirs) = (Vec::with_capacity(ours.len()), theirs.iter().peekable());
    for &[start, end] in &*ours {
        let mut rest = Some(start);
        while let Some((start, cut)) = rest.zip(theirs.peek().copied().filter(|cut| cut[0] <= end)) {
            if cut[0] > start {
                left.push([start, cut[0] - 1]);
            }
            // A cut that reaches the end may go on into the next range.
            rest = (cut[1] < end).then(|| start.max(cut[1] + 1));
            theirs.next_if(|_| rest.is_some());
        }
        left.extend(rest.map(|start| [start, end]));
    }
    *ours = left;
}
