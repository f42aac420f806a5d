# Heart disease at four hospitals. docs/clinical.md says where to get the files, and gives the results.
data:
  source:
    name: ./heart  # a folder with the four processed.*.data files
    header: [age, sex, cp, trestbps, chol, fbs, restecg, thalach, exang, oldpeak, slope, ca, thal, num]
  label: num
  classes: {healthy: 0, disease: [1, 2, 3, 4]}
  ignore: [slope, ca, thal]
  categorical: [cp, restecg]
  missing: drop
  scaling: client
  split: {val: 0, test: 0.34, stratify: true}
task: {name: classification, metrics: [accuracy, auroc, auprc, recall, specificity]}
model: linear
rounds: 50
train: {optimizer: adam, lr: 0.001, batch_size: 4}
