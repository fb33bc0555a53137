extends: language-id
names:
  {ar: m w z, bg: y t e, de: n j d, el: b x c, en: i v k, es: q p r, fr: p d l, hi: z n k, it: j t u, ja: t g r,
   nl: l p o, pl: r q i, pt: d b z, ru: v r a, sw: c c x, th: e m w, tr: u z v, ur: w u a, vi: k t p, zh: h k h}
