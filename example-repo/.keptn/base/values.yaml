# Values for every chart in every stage. A service or a stage can override them.
currency: EUR
