//! Resources the plain way, which is Mesos's: a list that is searched from the start. It is the baseline of the
//! benchmarks and the oracle of the tests, and trusts its input.

#[derive(Clone, PartialEq)]
enum Value {
    Scalar(i64),
    Ranges(Vec<(u64, u64)>),
    Set(Vec<String>),
}

#[derive(Clone, PartialEq)]
struct Entry {
    name: String,
    /// The role, and any principal and labels, which must be given in one order.
    reservation: String,
    volume: String,
    value: Value,
    copies: u64,
}

#[derive(Clone, Default)]
pub struct Naive(Vec<Entry>);

fn without(mut ours: Vec<(u64, u64)>, theirs: &[(u64, u64)]) -> Vec<(u64, u64)> {
    for &(from, to) in theirs {
        while let Some(index) = ours.iter().position(|&(start, end)| start <= to && from <= end) {
            let (start, end) = ours[index];
            ours.splice(
                index..=index,
                (start < from)
                    .then(|| (start, from - 1))
                    .into_iter()
                    .chain((to < end).then(|| (to + 1, end))),
            );
        }
    }
    ours
}

impl Entry {
    fn matches(&self, other: &Self) -> bool {
        let is_same_type = std::mem::discriminant(&self.value) == std::mem::discriminant(&other.value);
        (&self.name, &self.reservation, &self.volume) == (&other.name, &other.reservation, &other.volume)
            && is_same_type
            && (self.volume.is_empty() || self.value == other.value)
    }

    fn is_empty(&self) -> bool {
        self.copies == 0
            || match &self.value {
                Value::Scalar(amount) => *amount <= 0,
                Value::Ranges(spans) => spans.is_empty(),
                Value::Set(items) => items.is_empty(),
            }
    }
}

impl Naive {
    /// Takes the text as ringshard prints it, without counts of copies.
    pub fn parse(text: &str) -> Self {
        let mut all = Self::default();
        for entry in text.split(';').filter(|entry| entry.contains(':')) {
            let (key, value) = entry.rsplit_once(':').expect("it has one");
            let (key, volume) = key.split_at(key.find('[').unwrap_or(key.len()));
            let (name, reservation) = key.split_at(key.find('(').unwrap_or(key.len()));
            let items = || value[1..value.len() - 1].split(',').filter(|item| !item.is_empty());
            let span = |span: &str| {
                span.split_once('-')
                    .and_then(|(start, end)| start.parse().ok().zip(end.parse().ok()))
                    .expect("a range")
            };
            let value = match &value[..1] {
                "[" => Value::Ranges(items().map(span).collect()),
                "{" => Value::Set(items().map(str::to_owned).collect()),
                _ => Value::Scalar((value.parse::<f64>().expect("a number") * 1000.0).round() as i64),
            };
            all.add_entry(&Entry {
                name: name.into(),
                reservation: reservation.into(),
                volume: volume.into(),
                value,
                copies: 1,
            });
        }
        all
    }

    fn add_entry(&mut self, theirs: &Entry) {
        let merges = theirs.volume.is_empty() || theirs.volume.ends_with("<SHARED>");
        let Some(ours) = self.0.iter_mut().find(|ours| merges && ours.matches(theirs)) else {
            return self.0.extend((!theirs.is_empty()).then(|| theirs.clone()));
        };
        match (&mut ours.value, &theirs.value) {
            _ if !theirs.volume.is_empty() => ours.copies += theirs.copies,
            (Value::Scalar(ours), Value::Scalar(theirs)) => *ours += theirs,
            (Value::Set(ours), Value::Set(theirs)) => {
                ours.extend(theirs.iter().filter(|item| !ours.contains(item)).cloned().collect::<Vec<_>>())
            }
            (Value::Ranges(ours), Value::Ranges(theirs)) => {
                let mut all = [&ours[..], theirs].concat();
                all.sort_unstable();
                ours.clear();
                for (start, end) in all {
                    match ours.last_mut() {
                        Some(last) if start <= last.1.saturating_add(1) => last.1 = last.1.max(end),
                        _ => ours.push((start, end)),
                    }
                }
            }
            _ => unreachable!("they match"),
        }
    }

    fn subtract_entry(&mut self, theirs: &Entry) {
        let Some(index) = self.0.iter().position(|ours| ours.matches(theirs)) else { return };
        let ours = &mut self.0[index];
        match (&mut ours.value, &theirs.value) {
            _ if !theirs.volume.is_empty() => ours.copies = ours.copies.saturating_sub(theirs.copies),
            (Value::Scalar(ours), Value::Scalar(theirs)) => *ours -= theirs,
            (Value::Set(ours), Value::Set(theirs)) => ours.retain(|item| !theirs.contains(item)),
            (Value::Ranges(ours), Value::Ranges(theirs)) => *ours = without(std::mem::take(ours), theirs),
            _ => unreachable!("they match"),
        }
        if ours.is_empty() {
            self.0.swap_remove(index);
        }
    }

    pub fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|entry| self.add_entry(entry));
    }

    pub fn subtract(&mut self, other: &Self) {
        other.0.iter().for_each(|entry| self.subtract_entry(entry));
    }

    pub fn contains(&self, other: &Self) -> bool {
        let mut missing = other.clone();
        missing.subtract(self);
        missing.0.is_empty()
    }
}
