{# The Jinja template of the job that `init` writes. A line's "TO DO:" is also returned to the user. #}
{% set model = "google/siglip-base-patch16-224" %}
{% set labelled = guess.label or guess.findings %}
{% set tuned = guess.label and not guess.findings and rows >= fewest_to_tune %}
# Guessed from the table's columns: read each line, then run `fairray check` on this file.
# Its {{ "{:,}".format(rows) }} rows have these columns:
{% for column, values in columns.items() %}
#   {{ column | yaml }}: {{ values }}
{% endfor %}
data:
  manifest: {{ location | relative }}  # Paths are relative to this file.
{% if guess.places is none %}
  images: null  # TO DO: set data.images to the images' folders or archives.
{% elif guess.places is sequence %}
  images: [{{ guess.places | map("relative") | join(", ") }}]  # Files are found by name.
{% elif guess.places != manifest.images %}
  images: {{ guess.places | relative }}
{% endif %}
{% if guess.images | length > 1 %}
  image: [{{ guess.images | map("yaml") | join(", ") }}]  # Each image becomes a row.
{% elif guess.images %}
  image: {{ guess.images[0] | yaml }}
{% else %}
  image: null  # TO DO: set data.image to a column, or a template such as "{id}.png".
{% endif %}
{% if guess.repeats_images and labelled %}
  merge: null  # TO DO: set data.merge, since some images have several rows: any, majority or never.
{% if guess.reader %}
  reader: {{ guess.reader | yaml }}  # Each has one vote in a majority.
{% endif %}
{% endif %}
{% if sheet %}
  sheet: {{ sheet | yaml }}
{% endif %}
{% for column, values in guess.values.items() %}
{% set frontal = values | select("frontal") | list %}
{% if frontal and frontal != values %}
  # where: {{ "{" }}{{ column | yaml }}: [{{ frontal | map("yaml") | join(", ") }}]}  # Frontal views only.
{% endif %}
{% endfor %}
{% if guess.text %}
  text: {{ guess.text | yaml }}  # What each image is paired with in training.
{% elif guess.label and classes | length > 2 %}
  text: {{ ("a photo of {" ~ guess.label ~ "}") | yaml }}  # If you merge the label's classes, the model still learns each of these.
{% elif labelled %}
  text: null  # With no notes, captions come from the prompts.
{% else %}
  text: null  # TO DO: set data.text to a column, or a template such as "a {kind} scan".
{% endif %}
{% if guess.findings %}
{% if guess.findings_in %}
  findings_in: {{ guess.findings_in | yaml }}  # Each cell lists its row's findings.
{% endif %}
  findings:  # Remove any that is none. Rewrite the prompts. The verdict is about their mean,
    # unless you name some as comparison.findings.
{% for name in guess.findings %}
{% set said = name | replace("_", " ") | fold %}
{% set denied = "a " ~ said[3:] if said.startswith("no ") else "no " ~ said %}
    {{ name | yaml }}: {positive: {{ said | yaml }}, negative: {{ denied | yaml }}}
{% endfor %}
{% elif guess.label %}
{% if classes | length > 2 %}
  # For two classes, write label: {column: {{ guess.label | yaml }}, map: {well: [VALUE, ...], ill: [VALUE, ...]}},
  # and give prompts for those two alone, the positive class last.
{% endif %}
  label: {{ guess.label | yaml }}
  prompts:  # Each class in words like those of the texts. Rewrite them: they decide the scores.
{% for name in classes %}
{% set finding = ("no " if name != positive else "") ~ guess.label | fold if evident else name %}
    {{ name | yaml }}: {{ ("a photo of " ~ finding) | yaml }}
{% endfor %}
{% if classes | length == 2 %}
  positive: {{ positive | yaml }}{{ "" if evident else "  # TO DO: confirm data.positive, the class that counts as a finding." }}
{% endif %}
{% else %}
  # With no label, a run is judged by retrieval. To classify, see the tutorial, and add:
  # label: COLUMN
  # prompts: {VALUE: a healthy scan, OTHER VALUE: a scan with a lesion}
{% endif %}
{% for kind in guess.unsaid %}
  {{ kind }}: null  # TO DO: set data.{{ kind }} to what {{ marks[kind] }} means in a label: negative, positive or left_out.
{% endfor %}
{% if guess.subject is string %}
  subject: {{ guess.subject | yaml }}  # A subject's rows stay in one split.
{% elif guess.subject %}
  columns: {patient: {of: {{ guess.subject.of | yaml }}, pattern: {{ guess.subject.pattern | yaml }}}}
{% if guess.subject.pattern is naming_a_patient %}
  subject: patient  # A patient stays in one split.
{% else %}
  subject: patient  # TO DO: confirm data.subject, which is a guess at the patient in the paths.
{% endif %}
{% elif manifest.own_split %}
  # subject: COLUMN  # If a person can have several rows, name their id's column.
{% else %}
  # subject: COLUMN  # TO DO: set data.subject to the patient's column, if any has two images.
{% endif %}
{% if guess.split %}
  split: {{ guess.split | yaml }}
{% elif not manifest.own_split %}
  split: null  # A column of train, validation and test; without one, 60/20/20 are drawn.
{% endif %}
{% if guess.attributes %}
  attributes:  # The groups to compare.
{% else %}
  attributes: []  # TO DO: list in data.attributes the columns whose groups you compare.
{% endif %}
{% for name, source in guess.attributes.items() %}
{% if source.bins %}
    {{ name | yaml }}: {column: {{ source.column | yaml }}, bins: [{{ source.bins | map("number") | join(", ") }}]}  # Near the quartiles.
{% else %}
    {{ name | yaml }}: {{ source.column | yaml }}
{% endif %}
{% endfor %}
{% if guess.per_subject %}
  per_subject: [{{ guess.per_subject | map("yaml") | join(", ") }}]  # A blank takes the value of its subject's other rows.
{% endif %}
  missing: overall  # Rows without a group count overall only. Or: group, skip, stop.
  bad_images: stop  # Or skip, which counts them.
  long_texts: truncate  # Or window, which trains on a random stretch of each.
comparison: {group_margin: 0.01{{ ", seeds: 1" if tuned and not machine.has_gpu }}}  # Add folds: 5, and every row judges the study.
cluster: {workers: 1}
{% if labelled %}
# Fairness acts on every attribute, and is judged on the first, unless you add attributes: [NAME].
{% endif %}
{% if tuned %}
# Fine-tunes the last two blocks, and then fits a fair head. The precision suits {{ machine.description }}.
model: {name: {{ model }}, train_image: 2}
fairness: {method: refit, lambda: 2, over_groups: mean, epsilon: 1}
train: {epochs: 4, batch_size: 64, contrastive: notes, learning_rate: 1e-4, token_dropout: 0.84, precision: {{ machine.precision }}}
evaluation: {select: last}
{% if machine.has_gpu %}
# The frozen recipe did about as well in our studies. It passes over the images once, where this does so five times for each fold and seed.
{% else %}
# The frozen recipe did about as well in our studies. For each fold and seed, it saves about {{ "a third" if machine.precision == "bfloat16" else "half" }} of the time that encoding the images takes.
{% endif %}
# For that one, put this in place of train. `fairray check --plan` times either.
# train: {epochs: 0}
{% elif labelled %}
# Refits the last layer for the smallest gap in error rates that costs at most max_loss of accuracy.
model: {name: {{ model }}}
fairness: {method: refit, lambda: 3, epsilon: 1, max_loss: 0.01}
train: {epochs: 0}  # The towers stay as they came. Fine-tuning is for one label and thousands of rows.
{% else %}
{% set blocks = "all" if machine.has_gpu else 2 %}
fairness: {lambda: 1, epsilon: 0.01}  # On every attribute, unless you add attributes: [NAME].
# These two suit {{ machine.description }}.
model: {name: {{ model }}, train_image: {{ blocks }}, train_text: {{ blocks }}}
train: {epochs: 10, batch_size: 256, learning_rate: 1e-5, precision: {{ machine.precision }}, micro_batch_size: auto}
{% endif %}
