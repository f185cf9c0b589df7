//! One scrape's metrics, for those that are read off the operator's state and kept nowhere else.

use std::collections::BTreeMap;

use prometheus::TextEncoder;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

/// A metric's name and its help. A name that ends in `_total` is a counter's.
pub struct Family(pub &'static str, pub &'static str);

#[derive(Default)]
pub struct Exposition {
    families: BTreeMap<String, MetricFamily>,
}

impl Exposition {
    pub fn add<'a>(
        &mut self,
        Family(name, help): &Family,
        labels: impl IntoIterator<Item = (&'a str, &'a str)>,
        value: f64,
    ) {
        let is_counter = name.ends_with("_total");
        let pair = |(name, value): (&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.into());
            pair
        };
        let mut metric = Metric::from_label(labels.into_iter().map(pair).collect());
        if is_counter {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
        }
        let family = self.families.entry((*name).into()).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name((*name).into());
            family.set_help((*help).into());
            family.set_field_type(if is_counter { MetricType::COUNTER } else { MetricType::GAUGE });
            family
        });
        family.mut_metric().push(metric);
    }

    pub fn extend(&mut self, families: Vec<MetricFamily>) {
        self.families.extend(families.into_iter().map(|it| (it.name().into(), it)));
    }

    pub fn text(self) -> String {
        let families: Vec<_> = self.families.into_values().collect();
        TextEncoder.encode_to_string(&families).expect("every family has a name and a metric")
    }
}
